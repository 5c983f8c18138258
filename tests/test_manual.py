import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "build_api.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["build"](), "Run python docs/build_api.py"


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, heading in re.findall(
            r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
        ):
            found = page.parent / target if target else page
            assert found.exists(), (page.name, target)
            if heading:
                titles = re.findall(r"^#+ (.*)", found.read_text(encoding="utf-8"), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (
                    page.name,
                    heading,
                )
