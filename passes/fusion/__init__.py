"""Choosing the ops that share a kernel, making fusions of them, and undoing that."""
