"""fairseq's spellings of our flags, and its flags for machinery that thinwire does not have."""

import re
from collections.abc import Sequence

from thinwire import UsageError

_SYNONYMS = {
    "--fp16": "--precision=fp16",
    "--memory-efficient-fp16": "--precision=fp16",
    "--amp": "--precision=fp16",
    "--bf16": "--precision=bf16",
    "--memory-efficient-bf16": "--precision=bf16",
    "--save-async": "--background-saves",
    "--write-checkpoints-asynchronously": "--background-saves",
    "--no-save": "--no-epoch-checkpoints --no-last-checkpoints --keep=1",
}
_RENAMED = {"--distributed-world-size": "--nproc-per-node", "--nprocs-per-node": "--nproc-per-node"}
_OPTIONAL_VALUES = {
    "--print-alignment": ("hard|soft", "hard"),
    "--eval-bleu-remove-bpe": ("[^-].*", "subword_nmt"),
    "--constraints": ("ordered|unordered", "ordered"),
}

# A flag with "=" takes a value, and one with "=PATTERN" is without effect only for those values.
_EVERYWHERE = """
    --no-progress-bar --num-workers= --data-buffer-size= --empty-cache-freq= --suppress-crashes
    --task=translation --dataset-impl=mmap|cached|lazy|raw --lazy-load --raw-text
    --left-pad-source= --left-pad-target= --required-seq-len-multiple= --num-batch-buckets=
    --fp16-init-scale= --fp16-scale-window= --fp16-scale-tolerance= --fp16-no-flatten-grads
    --min-loss-scale= --threshold-loss-scale= --amp-batch-retries= --amp-init-scale=
    --amp-scale-window= --all-gather-list-size= --model-parallel-size=1 --reset-logging
    --wandb-project= --aim-repo= --aim-run-hash= --azureml-logging --profile --use-plasma-view
    --plasma-path= --on-cpu-convert-precision
"""
_UNLESS_TRAINING = """
    --log-interval= --log-format= --log-file= --tensorboard-logdir= --fp16 --bf16 --amp
    --memory-efficient-fp16 --memory-efficient-bf16
"""
_TRANSLATING = """
    --no-beamable-mm -j= --workers= --distributed-world-size=1 --train-subset=
    --valid-subset= --max-tokens-valid= --batch-size-valid= --max-sentences-valid=
    --model-overrides={}
"""
_WITHOUT_EFFECT = {
    "preprocess": f"{_UNLESS_TRAINING} --output-format= --seed= --cpu --tokenizer= --bpe=",
    "train": """
        -j= --workers= --ddp-backend=c10d|no_c10d|legacy_ddp|pytorch_ddp|fully_sharded
        --distributed-backend= --distributed-no-spawn --distributed-port= --distributed-num-procs=
        --device-id= --local_rank= --local-rank= --bucket-cap-mb= --find-unused-parameters
        --gradient-as-bucket-view --fix-batches-to-gpus --fast-stat-sync --broadcast-buffers
        --heartbeat-timeout= --zero-sharding= --cpu-offload --no-reshard-after-forward
        --fp32-reduce-scatter --use-sharded-state --not-fsdp-flatten-parameters
        --checkpoint-shard-count= --use-old-adam --max-tokens-valid= --batch-size-valid=
        --max-sentences-valid= --fixed-validation-seed= --ignore-unused-valid-subsets
        --no-save-optimizer-state --load-checkpoint-on-all-dp-ranks --reset-meters --tokenizer=
        --bpe= --test-subset= --gen-subset= --scoring= --sample-without-replacement=0
        --optimizer-overrides={} --eval-bleu-detok-args={}
    """,
    "generate": f"{_UNLESS_TRAINING} {_TRANSLATING} --scoring=bleu|sacrebleu",
    "interactive": f"{_UNLESS_TRAINING} {_TRANSLATING} --max-tokens= --gen-subset= --sacrebleu",
    "score": "",
}
_MACHINES = "give --nnodes and --master-addr on each machine"
_INSTEAD = {
    "--distributed-init-method": _MACHINES,
    "--distributed-rank": _MACHINES,
    "--ddp-comm-hook": "use --compress",
    "--use-bmuf": "--compress diloco also averages models, and rarely",
    "--continue-once": "--restore-file starts a run from a model's weights",
    "--share-all-embeddings": "fconv has only --share-input-output-embed",
}


def translated(action: str, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The arguments as our parser takes them, and notes for the user."""
    idle = {
        flag: (pattern or ".*") if sign else None
        for each in f"{_EVERYWHERE} {_WITHOUT_EFFECT[action]}".split()
        for flag, sign, pattern in [each.partition("=")]
    }
    rest, kept, dropped, notes = list(arguments), [], [], []
    while rest:
        flag, sign, value = (word := rest.pop(0)).partition("=")
        if not sign and rest:
            value = rest[0]
        if flag in idle and ((pattern := idle[flag]) is None or re.fullmatch(pattern, value)):
            dropped.append(flag)
            del rest[: bool(pattern and not sign)]
        elif flag in idle:
            raise UsageError(f"{flag} {value} is not supported; it takes only {idle[flag]}")
        elif flag in _INSTEAD:
            raise UsageError(f"{flag} is not supported; {_INSTEAD[flag]}")
        elif flag in _OPTIONAL_VALUES and not sign:
            pattern, usual = _OPTIONAL_VALUES[flag]
            kept.append(f"{flag}={rest.pop(0) if rest and re.fullmatch(pattern, value) else usual}")
        elif action != "train":
            kept.append(word)
        elif flag in _RENAMED:
            kept.append(word.replace(flag, _RENAMED[flag], 1))
        else:
            kept += _SYNONYMS[word].split() if word in _SYNONYMS else [word]
    if "--no-save" in arguments and action == "train":
        notes.append("--no-save still keeps the best model, and a checkpoint to restart from")
    if dropped:
        verb = "has" if len(dropped) == 1 else "have"
        notes.append(f"{', '.join(dropped)} {verb} no effect in thinwire")
    return kept, notes
