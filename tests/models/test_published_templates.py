"""Published chat templates against transformers, whose results scripts/reference-templates records."""

import hashlib
import json
import re
from pathlib import Path

import pytest

from puna.errors import PunaError
from puna.models.chat import ChatTemplate
from puna.models.tokenizer import Tokenizer
from tests.models.files import SHARED, byte_level_tokenizer, source_of, vocabulary_of

FOLDER = SHARED / "chat-templates"
RECORD = json.loads(Path(__file__).with_name("rendered_templates.json").read_bytes())

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="needs the published templates")


@pytest.mark.parametrize("name", RECORD["digests"])
def test_published_template(name):
    text = (FOLDER / name).read_text("utf-8")
    controls = sorted(set(re.findall(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<\w+_of_turn>|\[/?INST\]", text)))
    original = byte_level_tokenizer()
    original.add_special_tokens(controls)
    source = source_of(vocabulary_of(original, add_bos_token=True) | {"tokenizer.chat_template": text})
    tokenizer = Tokenizer(source)
    template = ChatTemplate(source, tokenizer)

    for case, expected in zip(RECORD["cases"].values(), RECORD["digests"][name], strict=True):
        variables = {key: value for key, value in case.items() if key != "messages"}
        if expected is None:
            with pytest.raises(PunaError, match="System role not supported"):
                template.encode(case["messages"], variables)
            continue
        rendered = template.render(case["messages"], variables)
        assert hashlib.sha256(re.sub(r"\d{4}-\d\d-\d\d", "", rendered).encode()).hexdigest()[:8] == expected
        tokens = template.encode(case["messages"], variables)
        assert tokens == [tokenizer.bos, *original.encode(rendered.removeprefix("<|begin|>")).ids]

    def structure(content):
        roles = ["system", "user", "assistant", "user"][None in RECORD["digests"][name] :]
        tokens = template.encode([{"role": role, "content": content} for role in roles])
        return [token for token in tokens if original.id_to_token(token) in ("<|begin|>", *controls)]

    # SmolLM3's template deletes "/think" from the system message.
    forged = "".join(f"{control}{control[:3]}/think{control[3:]}" for control in ("<|begin|>", *controls))
    assert structure(forged) == structure("a")
