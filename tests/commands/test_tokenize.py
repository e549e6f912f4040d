import pytest
import typer
from typer.testing import CliRunner

from puna.commands.flags import expanded
from puna.commands.tokenize import tokenize
from tests.models.files import byte_level_tokenizer, vocabulary_of, write_gguf

ORIGINAL = byte_level_tokenizer()
BEGIN, END = ORIGINAL.token_to_id("<|begin|>"), ORIGINAL.token_to_id("<|im_end|>")


@pytest.fixture
def run(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", vocabulary_of(ORIGINAL, add_bos_token=True))
    app = typer.Typer()
    app.command()(expanded(tokenize))
    return lambda *flags, **options: CliRunner().invoke(app, ["-m", str(path), *flags], **options)


def test_table_of_pieces(run):
    expected = (
        f"{BEGIN:6} -> '<|begin|>'\n    58 -> '['\n{END:6} -> '<|im_end|>'\nTotal number of tokens: 3\n"
    )
    assert run("-p", "[<|im_end|>", "--show-count").stdout == expected


def test_ids_of_standard_input(run):
    expected = ORIGINAL.encode("the\r\n").ids
    assert run("--stdin", "--ids", "--no-bos", input="the\r\n").stdout == f"{expected}\n"


def test_control_tokens_as_text(run):
    assert run("-p", "<|im_end|>", "--no-parse-special").stdout.count("\n") > 2


def test_a_text_is_needed(run):
    assert "give a text" in str(run().exception)
