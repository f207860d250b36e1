"""AMD GPUs: code objects from LLVM and ``ld.lld``, loaded by the HIP runtime."""
