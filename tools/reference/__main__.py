from tools.reference.pages import FOLDER, refreshed

for page in sorted(FOLDER.glob("*.md")):
    page.write_text(refreshed(page.read_text()))
