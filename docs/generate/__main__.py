from . import PAGES, filled

for page in PAGES:
    page.write_text(filled(page.read_text("utf-8")), "utf-8")
