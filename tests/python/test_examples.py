"""The examples of transformers, on tiny models."""

import re
import runpy
from pathlib import Path

import hugging_face as hf
import pytest
import split_models
import tokenizers
import transformers
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]


@pytest.mark.long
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


def test_roberta_learns_in_two_stages_from_the_meta_device(start, tmp_path):
    folder, file = tmp_path / "model", tmp_path / "reviews.csv"
    hf.make_tokenizer().save_pretrained(folder)
    config = split_models.roberta().model.config
    config.pad_token_id = 0
    transformers.RobertaForMaskedLM(config).save_pretrained(folder)
    rows = (f"w{i % 2} {text},{'good' if i % 2 else 'bad'}" for i, text in enumerate(hf.texts(200)))
    file.write_text("\n".join(["review,sentiment", *rows]))
    arguments = [file, "--model", folder, "--lr", 0.005, "--epochs", 5]
    run = start(ROOT / "examples/roberta_sentiment.py", workers=2, arguments=arguments).finish()
    assert "140 reviews to train on and 60 to validate: ['bad', 'good']" in run.stdout
    assert float(re.findall(r"accuracy: (.*)%", run.stdout)[0]) > 90
    assert len(run.events("split")[0]["stages"]) == 2
    plain = transformers.RobertaForSequenceClassification(config)
    for name in ("best", "final"):
        plain.load_state_dict(load_file(run.dir / f"{name}.safetensors"))


REVIEWS = [
    ('"Odd, but fun', "1"),
    ("Dull\x85 and long", "0"),
    ('So-called "art"', "0"),
    ("Fine", "1"),
]


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("".join(f"{text}  \t{label}\n" for text, label in REVIEWS), "utf-8"),
        (
            'My set\r\nid;label;text\r\n\r\n1;1;"""Odd, but fun"\r\n'
            '2;0;Dull\x85 and long\r\n3;0;"So-called ""art"""\r\n4;1;Fine',
            "utf-16",
        ),
    ],
)
def test_reviews_are_read_however_they_were_saved(tmp_path, content, encoding):
    read_reviews = runpy.run_path(ROOT / "examples/reviews.py")["read_reviews"]
    file = tmp_path / "reviews"
    file.write_bytes(content.encode(encoding))
    assert read_reviews(file) == REVIEWS
    file.write_text("good,1\nbad,0\nlong, dull,0\nfine,1\n")
    with pytest.raises(ValueError, match="line 3 has 3 cells"):
        read_reviews(file)
