"""Read and work the inspector's page."""

READY = "body[aria-busy=false]"


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def click(page, selector, text):
    page.locator(selector, has_text=text).first.click()


def view(page, name):
    click(page, "#tabs button", name)
