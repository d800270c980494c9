// RUN: hlo-opt %s -p optimize --check-passes --diff 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix=DIFF < %t

// Other dialects' ops stay, even unused ones, and a function may return several values.
// CHECK: %unused = arith.constant 1 : i32
// CHECK-NEXT: %wave = hlo.sine %x
// CHECK-NEXT: func.return %wave, %wave
// DIFF: -{{.*}}hlo.negate
// DIFF: no pass changes a result
builtin.module {
  func.func @main(%x : tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
    %unused = arith.constant 1 : i32
    %minus = "hlo.negate"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    %plus = "hlo.negate"(%minus) : (tensor<4xf32>) -> tensor<4xf32>
    %wave = "hlo.sine"(%plus) : (tensor<4xf32>) -> tensor<4xf32>
    %again = "hlo.sine"(%x) : (tensor<4xf32>) -> tensor<4xf32>
    func.return %wave, %again : tensor<4xf32>, tensor<4xf32>
  }
}
