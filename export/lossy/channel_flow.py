"""Tracks each channel from the convolution that produces it to its consumers."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from edge.core.array_types import Indices
from export.graph.editing import (
    create_constant,
    get_optional_input,
    get_run_time_inputs,
    is_constant,
    is_plain_conv,
    is_static_conv,
)

_CHANNELWISE_OPS = {
    *("Add", "Mul", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "Resize"),
}


class ChannelFlow:
    """Assigns an ID to each channel of `graph`.

    Channels that are added or multiplied share an ID, and can only be pruned together. A channel
    that reaches an unsupported operator is never prunable.
    """

    def __init__(self, graph: gs.Graph) -> None:
        self.channels: dict[str, Indices] = {}  # channel IDs by tensor name
        self._representatives = np.empty(0, np.int64)  # the merged ID of each channel
        required = [tensor.name for tensor in graph.outputs]
        for node in graph.toposort().nodes:
            if is_plain_conv(node) and len(node.outputs[0].shape or ()) == 4:
                new_ids = np.arange(node.outputs[0].shape[1]) + len(self._representatives)
                self.channels[node.outputs[0].name] = new_ids
                self._representatives = np.r_[self._representatives, new_ids]
            elif output_ids := self._propagate_channels(node):
                self.channels |= {t.name: c for t, c in zip(node.outputs, output_ids, strict=True)}
            else:
                required += [tensor.name for tensor in node.inputs]
        self.channels = {name: self._representatives[ids] for name, ids in self.channels.items()}
        self._required_ids = {c for name in required for c in self.channels.get(name, ())}

    def get_prunable_groups(self) -> list[Indices]:
        """Return the prunable channel IDs, grouped by the tensors that contain them."""
        tensor_names: dict[int, list[str]] = {}
        for name, ids in self.channels.items():
            for channel in ids.tolist():
                tensor_names.setdefault(channel, []).append(name)
        groups: dict[tuple[str, ...], list[int]] = {}
        for channel in sorted(tensor_names.keys() - self._required_ids):
            groups.setdefault(tuple(tensor_names[channel]), []).append(channel)
        return [np.array(group) for group in groups.values()]

    def get_kept_indices(self, tensor: gs.Tensor, pruned: Collection[int]) -> Indices:
        """Return the indices of the channels of `tensor` whose IDs are not in `pruned`."""
        if tensor.name not in self.channels:
            return np.arange(tensor.shape[1])
        return np.flatnonzero(~np.isin(self.channels[tensor.name], list(pruned)))

    def prune_node(self, node: gs.Node, pruned: Collection[int]) -> None:
        """Remove the `pruned` output channels from the constants of `node`, in a graph copy."""
        if node.outputs[0].name not in self.channels:
            return
        kept, (source, *rest) = self.get_kept_indices(node.outputs[0], pruned), node.inputs
        if node.op == "Conv":
            node.inputs = [source, *(create_constant(tensor.values[kept]) for tensor in rest)]
            if node.attrs.get("group", 1) > 1:
                node.attrs = {**node.attrs, "group": len(kept)}
        elif node.op == "Split":
            node.attrs = {"axis": 1}
            sizes = [len(self.get_kept_indices(output, pruned)) for output in node.outputs]
            node.inputs = [source, create_constant(sizes)]
        elif node.op == "Slice":
            start = (self.get_kept_indices(source, pruned) < _get_sliced_channels(node).start).sum()
            node.inputs = [source, *(create_constant([n]) for n in (start, start + len(kept), 1))]
        elif node.op in ("Add", "Mul"):
            for index, tensor in enumerate(node.inputs):
                if is_constant(tensor) and _get_channel_count(tensor) > 1:
                    node.inputs[index] = create_constant(tensor.values[..., kept, :, :])

    def _propagate_channels(self, node: gs.Node) -> Sequence[Indices]:
        """Return the channel IDs of each output, or nothing if `node` mixes channels."""
        inputs = get_run_time_inputs(node)
        if node.op in ("Add", "Mul"):  # ignore an operand that is broadcast over channels
            channel_count = _get_channel_count(node.outputs[0])
            inputs = [tensor for tensor in inputs if _get_channel_count(tensor) == channel_count]
        if not inputs or any(tensor.name not in self.channels for tensor in inputs):
            return ()
        parts = [self.channels[tensor.name] for tensor in inputs]
        if node.op == "Concat" and node.attrs["axis"] in (1, -3) and inputs == list(node.inputs):
            return [np.concatenate(parts)]
        if node.op == "Split" and node.attrs.get("axis") in (1, -3):
            sizes = [_get_channel_count(output) for output in node.outputs[:-1]]
            return np.split(parts[0], np.cumsum(sizes))
        if node.op == "Slice" and (span := _get_sliced_channels(node)):
            return [parts[0][span.start : span.stop]]
        if _is_channelwise(node, len(parts[0])):
            for pair in zip(parts[0], parts[-1], strict=True):
                first, second = self._representatives[list(pair)]
                self._representatives[self._representatives == second] = first
            return parts[:1]
        return ()


def _is_channelwise(node: gs.Node, channel_count: int) -> bool:
    if node.op == "Resize" and get_optional_input(node, 3):  # `sizes` fixes the channel count
        return False
    is_depthwise = is_static_conv(node) and node.attrs.get("group") == channel_count
    keeps_count = [_get_channel_count(tensor) for tensor in node.outputs] == [channel_count]
    return keeps_count and (is_depthwise or node.op in _CHANNELWISE_OPS)


def _get_channel_count(tensor: gs.Tensor) -> int:
    """Return the channel count of `tensor` when it is broadcast against an NCHW map."""
    return int([1, 1, 1, *(tensor.shape or ())][-3])


def _get_sliced_channels(node: gs.Node) -> range:
    """Return the channels that a Slice selects; empty unless they are a contiguous range."""
    if len(node.inputs) < 4 or not all(map(is_constant, node.inputs[1:])):
        return range(0)
    starts, ends, axes, *steps = (tensor.values.tolist() for tensor in node.inputs[1:])
    is_plain = axes in ([1], [-3]) and steps in ([], [[1]])
    return range(_get_channel_count(node.inputs[0]))[starts[0] : ends[0]] if is_plain else range(0)
