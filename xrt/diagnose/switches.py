"""Find the optimiser pass behind a fault, by turning passes off until it goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

# Whether the fault is gone under these runner options.
Cured = Callable[[dict[str, Any]], bool]

GRAPPLER_PASSES = """
    constant_folding arithmetic_optimization remapping layout_optimizer shape_optimization dependency_optimization
    loop_optimization function_optimization debug_stripper auto_mixed_precision use_plugin_optimizers
""".split()
# onnxruntime's graph transformers and rewrite rules. It ignores a name that it does not have.
ORT_PASSES = """
    ConstantFolding ConstantSharing CommonSubexpressionElimination DoubleQDQPairsRemover EnsureUniqueDQForNodeUnit
    FreeDimensionOverrideTransformer MatMulAddFusion ReshapeFusion TransposeOptimizer QDQPropagationTransformer
    EliminateIdentity EliminateSlice EliminateDropout UnsqueezeElimination ExpandElimination CastElimination
    CastChainElimination NoopElimination PreShapeNodeElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
    MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite ReluQuantRewrite GeluFusionL1
    LayerNormFusionL1 GeluFusionL2 LayerNormFusionL2 GeluFusion LayerNormFusion SimplifiedLayerNormFusion
    SkipLayerNormFusion EmbedLayerNormFusion AttentionFusion BiasGeluFusion FastGeluFusion QuickGeluFusion
    GeluApproximation BiasSoftmaxFusion BiasDropoutFusion GemmActivationFusion ConvActivationFusion
    ConvAddActivationFusion MatmulTransposeFusion MatMulScaleFusion MatMulActivationFusion
    MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion GatherSliceToSplitFusion GatherToSliceFusion
    GroupQueryAttentionFusion QDQS8ToU8Transformer QDQSelectorActionTransformer QDQFinalCleanupTransformer
    TransposeOptimizer_CPUExecutionProvider NchwcTransformer NhwcTransformer Level1_RuleBasedTransformer
    Level2_RuleBasedTransformer
""".split()


@dataclass(frozen=True)
class Switch:
    """`what` names the pass, and `setting` turns it off."""

    what: str
    setting: str


def _fewest(passes: Sequence[str], cured: Cured) -> list[str] | None:
    """The passes that must be off, by bisection. A second pass may redo what the first was stopped from doing."""
    if not cured({"disable": list(passes)}):
        return None
    needed: list[str] = []
    while not (needed and cured({"disable": needed})):
        low, high = 0, len(passes)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if cured({"disable": [*needed, *passes[:middle]]}) else (middle, high)
        if not passes:
            return None
        needed.append(passes[high - 1])
        passes = passes[: high - 1]
    return needed[::-1]


def int8_switch(cured: Cured) -> Switch | None:
    """On x86 without VNNI, onnxruntime adds pairs of uint8 x int8 products in 16 bits, where they saturate."""
    # The exact kernel is put in by an optimiser pass, so the optimiser must be on.
    if cured({"optimise": True, "config": {"session.x64quantprecision": "1"}}):
        return Switch(
            "its fast int8 kernel, whose sums saturate on a CPU without VNNI,",
            'SessionOptions.add_session_config_entry("session.x64quantprecision", "1"), or quantise with reduce_range',
        )
    return None


def ort_switch(cured: Cured) -> Switch | None:
    if names := _fewest(ORT_PASSES, cured):
        return Switch(
            f"its optimiser pass {' with '.join(names)}", f"InferenceSession(..., disabled_optimizers={names})"
        )
    for level in ("ORT_ENABLE_EXTENDED", "ORT_ENABLE_BASIC", "ORT_DISABLE_ALL"):
        if cured({"level": level}):
            return Switch("its optimiser", f"SessionOptions.graph_optimization_level = {level}")
    return None


def grappler_switch(cured: Cured) -> Switch | None:
    if names := _fewest(GRAPPLER_PASSES, cured):
        options = dict.fromkeys(names, False)
        return Switch(f"Grappler's {' with '.join(names)}", f"tf.config.optimizer.set_experimental_options({options})")
    if cured({"mode": "noopt"}):
        return Switch("Grappler", "tf.config.optimizer.set_experimental_options({'disable_meta_optimizer': True})")
    return None
