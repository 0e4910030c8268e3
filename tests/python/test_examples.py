"""The GPT-2 example, on a tiny model and the text of the licence."""

import re
from pathlib import Path

import hugging_face as hf
import tokenizers
import transformers

ROOT = Path(__file__).parents[2]


def test_fine_tuning_lowers_perplexity_and_survives_a_kill(start, tmp_path):
    text, folder = ROOT / "LICENSE", tmp_path / "model"
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    core.train(
        [str(text)],
        tokenizers.trainers.BpeTrainer(vocab_size=31, limit_alphabet=29, special_tokens=["?", "."]),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="?").save_pretrained(
        folder
    )
    hf.gpt2().save_pretrained(folder)
    arguments = [text, "--model", folder, "--block-size", 16, "--steps", 300, "--lr", 0.01]

    def example(workers):
        return start(ROOT / "examples/finetune_gpt2.py", workers=workers, arguments=arguments)

    alone, killed = example(1).finish(), example(2)
    killed.kill_a_worker()
    assert killed.finish().causes() == ["died"]
    before, after = map(float, re.findall(r"perplexity \w+: (\S+)", alone.stdout))
    assert after < 0.7 * before
    assert "digest" in alone.stdout
    assert killed.stdout == alone.stdout
    assert killed.events("step")[-1]["epoch"] > 0
