builtin.module @newer_opcodes {
  func.func @main(%x: tensor<4x4xf32>, %scales: tensor<4x2x!hlo.f8E5M3FNU>, %places: tensor<4x2xi8>, %roots: tensor<1xi32>) -> tuple<tensor<4x4xi1>, tensor<4x4xi1>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>> {
    %half = hlo.slice %x, slice = "{[0:4], [0:2]}" : (tensor<4x4xf32>) -> tensor<4x2xf32>
    %two_to_the = hlo.exp2 %x : tensor<4x4xf32>
    %binary_log = hlo.log2 %x : tensor<4x4xf32>
    %fused = hlo.fma %x, %two_to_the, %binary_log : tensor<4x4xf32>
    %total = hlo.compare %x, %fused, direction = LT, order = TOTAL : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xi1>
    %weak = hlo.compare %x, %fused, direction = LT, order = WEAK : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xi1>
    %rotated = hlo.shuffle %x, dimensions = [0, 1], mode = rotate, shifts = [1, -1] : tensor<4x4xf32>
    %scaled = hlo.dot_general %x, %x, %scales, lhs_contracting_dims = [1], rhs_contracting_dims = [0], block_scaling_config = "{lhs={scale_idx=2 block_sizes=1x2}}" : (tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x2x!hlo.f8E5M3FNU>) -> tensor<4x4xf32>
    %sparse = hlo.dot_general %half, %x, %places, lhs_contracting_dims = [1], rhs_contracting_dims = [0], sparsity_config = "{lhs={sparsity=1x2 dimension=1 stride=1 idx=2}}" : (tensor<4x2xf32>, tensor<4x4xf32>, tensor<4x2xi8>) -> tensor<4x4xf32>
    %rounded = hlo.dot %x, %x, lhs_contracting_dims = [1], rhs_contracting_dims = [0], algorithm = dot_bf16_bf16_f32 : tensor<4x4xf32>
    %at_root = hlo.collective_reduce %x, %roots, replica_groups = "{{0,1}}", has_dynamic_root = true : (tensor<4x4xf32>, tensor<1xi32>) -> tensor<4x4xf32>
      to_apply @add(%a: tensor<f32>, %b: tensor<f32>) {
        %r = hlo.add %a, %b : tensor<f32>
        hlo.return %r : tensor<f32>
      }
    %all = hlo.tuple %total, %weak, %rotated, %scaled, %sparse, %rounded, %at_root : (tensor<4x4xi1>, tensor<4x4xi1>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>) -> tuple<tensor<4x4xi1>, tensor<4x4xi1>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>>
    func.return %all : tuple<tensor<4x4xi1>, tensor<4x4xi1>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>>
  }
}
