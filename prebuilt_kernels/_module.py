"""What modules with constant MX weights share: each is held once, preshuffled, and their state has its plain form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch.types import Device

from ._operator.operator import _is_eager, _is_plain
from ._tensors import check_device
from .gemm import PreshuffledWeight, preshuffle
from .gemm._checks import check_a_dtype
from .gemm._operands import Weights
from .mx import MXTensor
from .mx._formats import BLOCK, FORMATS, format_named

State = dict[str, Any]
_PARTS = ("blocks", "scales")


class Storage(NamedTuple):
    """How a weight lies in its buffers. Those are bytes, so that no cast of a model's floats can reach them."""

    shape: torch.Size
    layout: Callable[..., Weights]
    dtypes: dict[str, torch.dtype]  # by the buffers' names

    def view(self, buffers: list[torch.Tensor], weight_dtype: str) -> PreshuffledWeight:
        tensors = [x if to == torch.uint8 else x.view(to) for x, to in zip(buffers, self.dtypes.values(), strict=True)]
        return PreshuffledWeight(self.shape, weight_dtype, self.layout(*tensors))


class MXModule(torch.nn.Module):
    """Its weights are in buffers that the state leaves out. The state has ``blocks`` and ``scales`` for each."""

    def __init__(self, weight_dtype: str, a_dtype: str | None) -> None:
        torch.nn.Module.__init__(self)  # a subclass may also be an nn.Linear, whose dense weight it must not get
        format_named("weight_dtype", weight_dtype)
        check_a_dtype(a_dtype)
        self.weight_dtype, self.a_dtype = weight_dtype, a_dtype
        self._storage: dict[str, Storage] = {}
        self._views: dict[str, tuple[list[int], PreshuffledWeight]] = {}  # with the addresses that each is of
        self._witnesses: dict[str, torch.Tensor] = {}

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights, by their attributes' names, without padding."""
        raise NotImplementedError

    def _padded_rows(self, name: str) -> int:
        return self._shapes()[name][-2]

    # The buffers

    def _hold(self, name: str, weight: PreshuffledWeight) -> None:
        for key in self._storage[name].dtypes if name in self._storage else ():
            delattr(self, key)
        tensors = {f"_{name}_{field}": x for field, x in weight._tensors._asdict().items()}
        for key, x in tensors.items():
            self.register_buffer(key, x.view(torch.uint8), persistent=False)
        self._storage[name] = Storage(weight.shape, type(weight._tensors), {key: x.dtype for key, x in tensors.items()})
        self._views.pop(name, None)

    def _held(self, name: str) -> PreshuffledWeight:
        """A view of what the buffers hold now: ``functional_call`` and others swap them without telling the module."""
        storage = self._storage[name]
        buffers: list[torch.Tensor] = [self._buffers[key] for key in storage.dtypes]  # type: ignore[misc]
        if not (_is_eager() and _is_plain(buffers[0])):
            return storage.view(buffers, self.weight_dtype)
        addresses = [x.data_ptr() for x in buffers]
        if name not in self._views or self._views[name][0] != addresses:
            with torch.inference_mode(False):  # the view outlives the caller's mode
                self._views[name] = addresses, storage.view(buffers, self.weight_dtype)
        return self._views[name][1]

    def _operand(self, name: str, x: torch.Tensor) -> PreshuffledWeight:
        """The weight for a product with ``x``."""
        weight, what = self._held(name), type(self).__name__
        if weight.device.type == "meta" and not x.is_meta:
            raise RuntimeError(f"this {what} is on the meta device: load a state with assign=True, or use to_empty")
        self._check_unwritten(name)
        return weight

    def _check_unwritten(self, name: str) -> None:
        if self._was_written(name):
            raise RuntimeError(
                f"a tensor of this {type(self).__name__}'s state was written in place, but it is a copy of the "
                "preshuffled weight: pass the state to load_state_dict, or clone the tensor if the layer is to stay as "
                "it was"
            )

    @torch.compiler.assume_constant_result  # so a compiled function looks when it is traced
    def _was_written(self, name: str) -> bool:
        return name in self._witnesses and self._witnesses[name]._version > 0

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind ``to``, ``cuda`` and their kin. Another device may have another layout, so the plain weight moves."""
        for name in list(self._storage):
            probe = torch.empty(0, dtype=torch.uint8, device=self._held(name).device)
            if fn(probe).device != probe.device:
                self._set(name, *map(fn, self._plain(name)))
        ours = {id(self._buffers[key]) for storage in self._storage.values() for key in storage.dtypes}
        return super()._apply(lambda x: x if id(x) in ours else fn(x), recurse)

    # The plain form

    def _zeros(self, name: str, device: Device) -> tuple[torch.Tensor, torch.Tensor]:
        *rows, k = self._shapes()[name]
        scales = torch.zeros(*rows, padded(k) // BLOCK, dtype=torch.uint8, device=device)
        return scales.new_zeros(*scales.shape, FORMATS[self.weight_dtype].block_bytes), scales

    def _prepare(self, name: str, weight: MXTensor) -> PreshuffledWeight:
        check_device(f"an {type(self).__name__}", weight.device)
        if rows := self._padded_rows(name) - weight.shape[-2]:
            data, scales = (torch.nn.functional.pad(x, (0, 0, 0, rows)) for x in weight._tensors)
            weight = MXTensor(data, scales, weight.dtype)
        return preshuffle(weight)

    def _set(self, name: str, blocks: torch.Tensor, scales: torch.Tensor) -> None:
        self._hold(name, self._prepare(name, MXTensor(blocks, scales, self.weight_dtype)))

    def _plain(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self._shapes()[name][-2]
        data, scales = (x[..., :rows, :].contiguous() for x in self._held(name).unshuffle()._tensors)
        return data.unflatten(-1, (scales.shape[-1], FORMATS[self.weight_dtype].block_bytes)), scales

    def _state(self, name: str) -> tuple[torch.Tensor, ...]:
        """The plain form, for a user who may write to it and expect the layer to change.

        Where it is a copy, it shares the version counter of an empty witness, which so tells of any such write.
        """
        plain = self._plain(name)
        if not (_is_eager() and _is_plain(plain[0])):
            return plain
        if any(plain[0].data_ptr() == x.data_ptr() for x in self.buffers(recurse=False)):
            return plain
        with torch.inference_mode(False):  # or there would be no counters
            witness = self._witnesses.setdefault(name, torch.empty(0, dtype=torch.uint8, device="cpu"))
            watched = witness.detach(), witness.detach()
            for alias, x in zip(watched, plain, strict=True):
                alias.data = x.clone() if x.is_inference() else x
        return watched

    # Saving and loading

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        for name in self._shapes():
            destination.update(zip(_keys(name, prefix), self._state(name), strict=True))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: State, prefix: str, metadata: State, strict: bool, missing: list[str], unexpected: list[str],
        errors: list[str],
    ) -> None:  # fmt: skip
        ours = {name: _keys(name, prefix) for name in self._shapes()}
        others = {key: x for key, x in state.items() if not any(key in keys for keys in ours.values())}
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        for name, keys in ours.items():
            absent = [key for key in keys if key not in state]
            missing += absent
            if len(absent) == 1:
                errors.append(f"{keys[0]} and {keys[1]} can only be loaded together, but {absent[0]} is missing")
            elif not absent:
                try:
                    self._load(name, state[keys[0]], state[keys[1]], metadata.get("assign_to_params_buffers", False))
                except (TypeError, ValueError) as error:
                    errors.append(f"cannot load {keys[0]} and {keys[1]}: {error}")

    def _checked(self, name: str, blocks: torch.Tensor, scales: torch.Tensor, assign: bool) -> MXTensor:
        weight, (*rows, k) = MXTensor(blocks, scales, self.weight_dtype), self._shapes()[name]
        if weight.shape != (shape := (*rows, padded(k))):
            raise ValueError(f"they hold a weight of the shape {tuple(weight.shape)}, but this layer's is {shape}")
        if self._held(name).device.type == "meta" and not assign:
            raise ValueError("this layer is on the meta device, so pass assign=True")
        return weight

    def _load(self, name: str, blocks: torch.Tensor, scales: torch.Tensor, assign: bool) -> None:
        weight, held = self._checked(name, blocks, scales, assign), self._held(name)
        loaded = self._prepare(name, weight if assign else weight.to(held.device))
        self._witnesses.pop(name, None)
        if assign or type(loaded._tensors) is not type(held._tensors):  # or the CPU now imitates another architecture
            return self._hold(name, loaded)
        for old, new in zip(held._tensors, loaded._tensors, strict=True):
            old.copy_(new)  # in place, where a CUDA graph finds it

    def __getstate__(self) -> State:
        """With each weight as its attribute, which pickles in the plain format, and without its buffers."""
        ours = {key for storage in self._storage.values() for key in storage.dtypes}
        state = super().__getstate__() | {name: getattr(self, name) for name in self._shapes()}
        state["_buffers"] = {key: x for key, x in self._buffers.items() if key not in ours}
        state["_non_persistent_buffers_set"] = self._non_persistent_buffers_set - ours
        return {key: x for key, x in state.items() if key not in ("_storage", "_views", "_witnesses")}

    def __setstate__(self, state: State) -> None:
        super().__setstate__(state | {"_storage": {}, "_views": {}, "_witnesses": {}})
        for name in self._shapes():
            setattr(self, name, vars(self).pop(name))


def _keys(name: str, prefix: str = "") -> list[str]:
    return [prefix + part if name == "weight" else f"{prefix}{name}_{part}" for part in _PARTS]


def weight_property(name: str) -> property:
    def get(module: MXModule) -> PreshuffledWeight | None:
        weight = module._held(name)
        return None if weight.device.type == "meta" else weight

    def assign(module: MXModule, weight: PreshuffledWeight | None) -> None:
        *batch, _, k = module._shapes()[name]
        wanted = (*batch, module._padded_rows(name), padded(k)), module.weight_dtype
        if weight is None:
            module._set(name, *module._zeros(name, "meta"))
        elif isinstance(weight, PreshuffledWeight) and (weight.shape, weight.dtype) == wanted:
            module._hold(name, weight)
        elif isinstance(weight, MXTensor) and (weight.shape, weight.dtype) == wanted:
            module._hold(name, preshuffle(weight))
        else:
            raise TypeError(f"{name} must be an {wanted[1]} weight of the shape {wanted[0]}, got {weight!r}")
        module._witnesses.pop(name, None)

    return property(get, assign, doc="The :class:`PreshuffledWeight`, which is the only copy; ``None`` on ``meta``.")


def state_property(name: str, part: str) -> property:
    def refuse(module: MXModule, value: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            f"an {type(module).__name__} holds its weight preshuffled, so its {part} cannot be set alone: use "
            "load_state_dict, or give functional_call the named_buffers of another layer"
        )

    def get(module: MXModule) -> torch.Tensor:
        return module._state(name)[_PARTS.index(part)]

    doc = f"The uint8 {part} of ``{name}`` as ``state_dict()`` has them. They are a copy, made anew at each use."
    return property(get, refuse, doc=doc)


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def pad_last(x: torch.Tensor, size: int) -> torch.Tensor:
    """``x``, with zeros at the end of its last axis up to that size."""
    return x if x.shape[-1] == size else torch.nn.functional.pad(x, (0, size - x.shape[-1]))


def frozen(bias: torch.Tensor | None) -> torch.nn.Parameter | None:
    return None if bias is None else torch.nn.Parameter(bias.detach().clone(), requires_grad=False)
