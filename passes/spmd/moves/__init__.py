"""Moving data between devices: from one tiling to another, and between neighbours."""
