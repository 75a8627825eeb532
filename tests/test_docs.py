import re
from pathlib import Path

import pytest

from longrein.core.settings import Settings
from longrein.jobs.config import Config
from longrein.jobs.kinds import KINDS, find_kind

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_docs_list_every_config_key_and_no_other():
    sections = [(name, find_kind(name, kind)) for name, kinds in KINDS.items() for kind in kinds]
    sections += [(name, type(field.default)) for name, field in Config.model_fields.items()]
    keys = {f"{name}.{key}" for name, cls in sections if issubclass(cls, Settings) for key in cls.model_fields}
    text = "\n".join(page.read_text() for page in PAGES)
    assert set(re.findall(rf"`((?:{'|'.join(Config.model_fields)})\.\w+)", text)) == keys


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text())
    assert links
    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
