"""The `ctc` kind's choice between its two sorts of aligner."""

import transformers

from speechfleet.contract.kinds import CtcSettings
from speechfleet.worker.units.align.ctc_unit import CtcAlignUnit
from speechfleet.worker.units.align.qwen_unit import QwenAlignUnit
from speechfleet.worker.units.base import AnyUnit, LoadContext
from speechfleet.worker.units.pretrained import begin_loading


def open_aligner(settings: CtcSettings, context: LoadContext) -> AnyUnit:
    folder = begin_loading(settings, context)
    is_qwen = transformers.AutoConfig.from_pretrained(folder).model_type == "qwen3_asr"
    return (QwenAlignUnit if is_qwen else CtcAlignUnit)(settings, folder, context.device)
