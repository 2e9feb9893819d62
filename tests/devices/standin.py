"""A second device that computes on the CPU, and is as unforgiving as a GPU.

It refuses tensors of two devices in one operation, dies on an index out of range, can run out of
memory, and keeps a `ledger` of what a GPU would pay for. Importing this registers it, for good, so
that must happen before the process's first backward pass.
"""

import contextlib
import dataclasses
import functools
import math
import traceback
from collections import Counter

import torch
from torch.utils import backend_registration

aten = torch.ops.aten
NAME = "standin"


class DeviceAssert(BaseException):
    """On CUDA this ends the process's use of the device, so no `except Exception` may catch it."""


@dataclasses.dataclass
class Ledger:
    waits: Counter = dataclasses.field(default_factory=Counter)  # by the line that caused them
    products: Counter = dataclasses.field(default_factory=Counter)  # multiply-adds, by dtype
    largest_tensor: int = 0  # in bytes
    memory_limit: float = math.inf  # for one tensor


_ledgers = []


@contextlib.contextmanager
def ledger(**limits):
    _ledgers.append(Ledger(**limits))
    try:
        yield _ledgers[-1]
    finally:
        _ledgers.pop()


def _note_wait(cause):
    for one in _ledgers:
        frames = [f for f in traceback.extract_stack() if "gengap_fast/" in f.filename]
        # The modes pass on the calls of others.
        frames = [f for f in frames if f.name != "__torch_function__"]
        if frames:
            place = frames[-1].filename.rpartition("gengap_fast/")[2]
            one.waits[f"{cause} at {place}:{frames[-1].lineno}"] += 1


class _Queue:
    """A stream and its events. A copy to the host that does not block is garbage until it lands."""

    def __init__(self):
        self.copies, self._was_asked = [], False

    def record_event(self):
        event = _Queue()
        event.copies, self.copies = self.copies, []
        return event

    def query(self):
        if self._was_asked:
            self.land()
        self._was_asked = True
        return not self.copies

    def synchronize(self):
        if self.copies:
            _note_wait("synchronize")
        self.land()

    def land(self):
        while self.copies:
            torch.Tensor.copy_(*self.copies.pop())


class _Runtime(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA. The random generator is the CPU's."""

    queue = _Queue()

    def current_stream(self, device=None):
        return self.queue

    def stream(self, stream):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        self.queue.synchronize()

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _Runtime())
DEVICE = torch.device(NAME, 0)
_AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


def _is_here(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _mapped(function, value):
    """Far quicker than torch's own trees, and an operation's arguments are simple."""
    if isinstance(value, (tuple, list)):
        return [_mapped(function, item) for item in value]
    return function(value)


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _on_host(tensor):
    """The same memory, as a tensor of the CPU."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(tensor.untyped_storage().owner, *_geometry(tensor))


def _on_device(host, tensor=None):
    """The other way round. With `tensor`, that is made to show the memory."""
    owner = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), DEVICE, owner.nbytes()
    )
    storage.owner = owner
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    return aten.set_.source_Storage_storage_offset.redispatch(
        _AS_ON_CPU, tensor, storage, *_geometry(host)
    )


_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "mv", "dot"}
# The host needs their result, its size, or to know that they worked.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "unique_dim"}
_WAITING |= {"_unique2", "unique_consecutive", "_linalg_eigh", "_linalg_check_errors"}


def _check(name, args, kwargs):
    def require_here(value):
        if isinstance(value, torch.Tensor) and value.is_cpu and value.ndim:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}.")

    _mapped(require_here, (args[0], args[2:]) if name in _INDEXING else (*args, *kwargs.values()))
    if name in _PRODUCTS:
        left, right = args[-2:]
        if not (right.is_floating_point() or right.is_complex()):
            raise RuntimeError(f"{name} is not implemented for {right.dtype} on this device.")
        for one in _ledgers:
            one.products[right.dtype] += left.numel() * (right.shape[-1] if right.ndim > 1 else 1)
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    if name in _WAITING or any(x.dtype == torch.bool or not _is_here(x) for x in indices):
        _note_wait(name)


def _copy(source, target, non_blocking=False):
    crosses = _is_here(source) != _is_here(target)
    host, into = (_on_host(x) if _is_here(x) else x for x in (source, target))
    if crosses and not non_blocking:
        _note_wait("copy to the device" if _is_here(target) else "copy to the host")
        _Runtime.queue.land()
    if crosses and non_blocking and _is_here(source):
        _Runtime.queue.copies.append((into.fill_(1), host.clone()))
    else:
        into.copy_(host)
    return target


@functools.cache
def _facts(op):
    """Its name, whether it only changes strides, and the places of its tensors."""
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    places = [k for k, one in enumerate(arguments) if str(one.type) == "Tensor"]
    return name, op.is_view or name == "set_", places


def _dispatch(op, *args, **kwargs):
    name, is_view, places = _facts(op)
    if is_view:
        return op.redispatch(_AS_ON_CPU, *args, **kwargs)
    if name == "_copy_from":
        return _copy(*args, **kwargs)
    _check(name, args, kwargs)
    twins = {}

    def down(value):
        if not _is_here(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        host = _on_host(value)
        twins[id(host)] = host, value
        return host

    def up(host):
        if not isinstance(host, torch.Tensor):
            return host
        if id(host) in twins:
            own = twins[id(host)][1]
            return own if _geometry(own) == _geometry(host) else _on_device(host, own)
        if host._is_zerotensor():
            host = torch.zeros(host.shape, dtype=host.dtype, device="cpu")
        for one in _ledgers:
            if (size := host.untyped_storage().nbytes()) > one.memory_limit:
                raise torch.OutOfMemoryError(f"Tried to allocate {size} bytes.")
            one.largest_tensor = max(one.largest_tensor, size)
        return _on_device(host)

    args, kwargs = _mapped(down, args), {k: _mapped(down, v) for k, v in kwargs.items()}
    # Where a number was wrapped as a tensor, it has been unwrapped, and fits another overload.
    is_unwrapped = any(isinstance(args[k], (int, float)) for k in places if k < len(args))
    try:
        result = (op.overloadpacket if is_unwrapped else op)(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if "is out of bounds" in str(error) or "index out of range in self" in str(error):
            raise DeviceAssert(f"{name}: {error}") from error
        raise
    return tuple(_mapped(up, result)) if isinstance(result, tuple) else _mapped(up, result)


def _to_copy(source, **options):
    """torch's own would ask for pinned memory."""
    if options.get("non_blocking") and getattr(options.get("device"), "type", None) == "cpu":
        target = torch.empty(source.shape, dtype=options.get("dtype") or source.dtype, device="cpu")
        return _copy(source, target, non_blocking=True)
    return aten._to_copy.default.redispatch(_AS_ON_CPU, source, **options)


def _lstm_cell(from_input, from_hidden, cell, *biases):
    gates = sum((bias for bias in biases if bias is not None), from_input + from_hidden)
    admit, keep, candidate, emit = gates.unflatten(1, (4, -1)).unbind(1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = (
        (gates if bias is None else gates + bias).chunk(3, 1)
        for gates, bias in ((from_input, input_bias), (from_hidden, hidden_bias))
    )
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate.lerp(hidden, (x[1] + h[1]).sigmoid()), from_input


_EVERYTHING, _ATEN = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_EVERYTHING.fallback(_dispatch, "PrivateUse1")
# torch's own versions of these, for a device that it does not know, only raise.
for _op in (aten.convolution.default, aten.convolution_backward.default):
    _ATEN.impl(_op, functools.partial(_dispatch, _op), "PrivateUse1")
_ATEN.impl("_to_copy", _to_copy, "PrivateUse1")
_ATEN.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
_ATEN.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
# As on CUDA, `model.to` must keep each parameter the same object.
torch.__future__.set_swap_module_params_on_conversion(True)


def _cloned(storage, clone=torch.UntypedStorage.clone):
    """A device in Python has no allocator, which `copy.deepcopy` would ask."""
    if storage.device.type != NAME:
        return clone(storage)
    host = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.owner.clone())
    return _on_device(host).untyped_storage()


class _CpuGenerators(type):
    real = torch.Generator

    def __call__(cls, device=None):
        return cls.real()

    def __instancecheck__(cls, value):
        return isinstance(value, cls.real)


torch.UntypedStorage.clone = _cloned
torch.Generator = _CpuGenerators("Generator", (), {})
