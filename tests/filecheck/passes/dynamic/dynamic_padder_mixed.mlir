// RUN: hlo-opt %s -p dynamic_padder | FileCheck %s

// Other dialects' ops stay, and a function may return several values.
// CHECK-LABEL: func.func @main
// CHECK-SAME: -> (tensor<i32>, i32)
// CHECK-NEXT: %sum = arith.addi %k, %k : i32
// CHECK-NEXT: func.return %n, %sum
func.func @main(%p: tensor<4xf32>, %n: tensor<i32>, %k: i32) -> (tensor<i32>, i32) {
  %x = "hlo.set_dimension_size"(%p, %n) <{dimensions = #hlo.dims<[0]>}> : (tensor<4xf32>, tensor<i32>) -> tensor<?xf32, #hlo.bounds<4>>
  %sum = arith.addi %k, %k : i32
  %size = "hlo.get_dimension_size"(%x) <{dimensions = #hlo.dims<[0]>}> : (tensor<?xf32, #hlo.bounds<4>>) -> tensor<i32>
  func.return %size, %sum : tensor<i32>, i32
}
