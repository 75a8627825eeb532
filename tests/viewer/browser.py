"""Debian's Chromium, on the real command's page."""

import json
import os
import shutil
import signal
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

from tests.cli.commands import started
from tests.sandboxes.machine import require


class Page:
    def __init__(self, driver, url):
        self.driver, self.url = driver, url

    def go(self, place):
        self.driver.get("about:blank")
        self.driver.get(f"{self.url}#{place}")
        self.until("main[aria-busy=false]")

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        return self.driver.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def until(self, selector, holds=bool):
        WebDriverWait(self.driver, 60, 0.02).until(lambda _: holds(self.texts(selector)))
        return self.texts(selector)


@contextmanager
def browsing(folder, *runs, size=(1280, 900)):
    require("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["headless", "disable-background-networking", "disable-component-update", "disable-gpu", "hide-scrollbars"]
    for flag in [*flags, f"window-size={size[0]},{size[1]}", *(["no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(f"--{flag}")
    with started(folder, "view", *runs, "--port=0", "--json") as viewer:
        try:
            with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
                yield Page(driver, json.loads(viewer.stdout.readline())["url"])
        finally:
            viewer.send_signal(signal.SIGINT)
    assert viewer.returncode == 0
