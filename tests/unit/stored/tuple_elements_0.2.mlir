builtin.module @tuple_elements {
  func.func @main(%pair: tuple<tensor<2xf32>, tensor<2xf32>>) -> tensor<2xf32> {
    %pair.element1 = hlo.get_tuple_element %pair, index = 1 : (tuple<tensor<2xf32>, tensor<2xf32>>) -> tensor<2xf32>
    %pair.element0 = hlo.get_tuple_element %pair, index = 0 : (tuple<tensor<2xf32>, tensor<2xf32>>) -> tensor<2xf32>
    %difference = hlo.subtract %pair.element1, %pair.element0 : tensor<2xf32>
    func.return %difference : tensor<2xf32>
  }
}
