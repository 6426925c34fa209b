"""Loading a `ctc` unit, as Qwen3's forced aligner or as a CTC model, whichever its config names."""

import transformers

from speechfleet.contract.kinds import CtcSettings
from speechfleet.worker.models.align.ctc_model import CtcAlignModel
from speechfleet.worker.models.align.qwen_model import QwenAlignModel
from speechfleet.worker.models.base import AnyModel, LoadContext
from speechfleet.worker.models.runtime.pretrained import begin_loading


def load_aligner(settings: CtcSettings, context: LoadContext) -> AnyModel:
    folder = begin_loading(settings, context)
    if transformers.AutoConfig.from_pretrained(folder).model_type == "qwen3_asr":
        return QwenAlignModel(settings, folder, context.device)
    return CtcAlignModel(settings, folder, context.device)
