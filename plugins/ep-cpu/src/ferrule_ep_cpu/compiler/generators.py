"""The code generator for each class of kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule.lowering import Attention, Nest
from ferrule_ep_cpu.kernels.attention import generate_attention
from ferrule_ep_cpu.kernels.float64_matmul import Float64Product, generate_float64_product
from ferrule_ep_cpu.kernels.kernel import Kernel
from ferrule_ep_cpu.kernels.linear_attention import LinearAttention, generate_linear_attention
from ferrule_ep_cpu.kernels.loops import generate_nest
from ferrule_ep_cpu.kernels.masks import CountFlags, ListFlags, generate_count, generate_flag_list
from ferrule_ep_cpu.kernels.matmul import generate_product
from ferrule_ep_cpu.kernels.product_task import PanelProduct
from ferrule_ep_cpu.kernels.random import RandomKey, generate_key
from ferrule_ep_cpu.kernels.recurrent import RecurrentScan, generate_scan
from ferrule_ep_cpu.kernels.roi_align import RoiAlign, generate_roi_align
from ferrule_ep_cpu.kernels.selection import TopK, generate_top_k
from ferrule_ep_cpu.kernels.suppression import ListChoices, Suppression, generate_choice_list, generate_suppression
from ferrule_ep_cpu.kernels.trees import Forest, generate_forest
from ferrule_ep_cpu.kernels.unique import GroupRows, generate_groups
from ferrule_ep_cpu.kernels.winograd import BlockedWinograd, generate_winograd

GENERATORS: dict[type, Callable[[Kernel, Any], None]] = {
    Attention: generate_attention,
    BlockedWinograd: generate_winograd,
    CountFlags: generate_count,
    Float64Product: generate_float64_product,
    Forest: generate_forest,
    GroupRows: generate_groups,
    LinearAttention: generate_linear_attention,
    ListChoices: generate_choice_list,
    ListFlags: generate_flag_list,
    Nest: generate_nest,
    PanelProduct: generate_product,
    RandomKey: generate_key,
    RecurrentScan: generate_scan,
    RoiAlign: generate_roi_align,
    Suppression: generate_suppression,
    TopK: generate_top_k,
}
