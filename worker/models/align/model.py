"""The `ctc` kind's choice between its two sorts of aligner."""

import transformers

from speechfleet.contract.kinds import CtcSettings
from speechfleet.worker.models.align.ctc_model import CtcAlignModel
from speechfleet.worker.models.align.qwen_model import QwenAlignModel
from speechfleet.worker.models.base import AnyModel, LoadContext
from speechfleet.worker.models.runtime.pretrained import begin_loading


def open_aligner(settings: CtcSettings, context: LoadContext) -> AnyModel:
    folder = begin_loading(settings, context)
    is_qwen = transformers.AutoConfig.from_pretrained(folder).model_type == "qwen3_asr"
    return (QwenAlignModel if is_qwen else CtcAlignModel)(settings, folder, context.device)
