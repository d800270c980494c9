"""How `hlo-reduce` shrinks a module that fails."""
