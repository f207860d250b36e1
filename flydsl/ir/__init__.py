"""Intermediate representations: building and reading MLIR, writing LLVM IR, and the targets they are meant for."""
