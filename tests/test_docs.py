import re
import shlex

import pytest

from deployments.cli.main import _parser
from serving.config import flags, model_file
from serving.config.models import ModelConfig
from tests.support.server import REPOSITORY

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]
TEXT = "\n".join(page.read_text() for page in PAGES)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


def test_config_samples_are_valid():
    samples = [model_file.parse_whole(block.encode(), "sample.yaml") for block in blocks("yaml")]
    assert all(each.models or each.defaults for each in samples)


def test_commands_parse():
    commands = [
        shlex.split(re.split(r" (?:2?>|\|\|)", line)[0], comments=True)
        for block in blocks("sh")
        for line in block.splitlines()
    ]
    commands = [words[1:] for words in commands if words[:1] == ["tenserve"]]
    assert commands
    for words in commands:
        assert not flags.parse(words[1:])[1] if words[0] == "serve" else _parser().parse_args(words)


def test_the_reference_has_every_flag_and_key():
    page = (REPOSITORY / "docs/configuration.md").read_text()
    assert page.endswith(
        "".join(f"| `{name}` | {default} | {text} |\n" for name, default, text in flags.table())
    )
    assert not [key for key in ModelConfig.model_fields if f"`{key}`" not in page]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
