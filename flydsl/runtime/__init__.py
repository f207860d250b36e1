"""Questions about the devices that kernels run on."""

__all__: list[str] = []
