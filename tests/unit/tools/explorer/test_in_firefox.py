from explorer_pages import explorer, find_browser
from firefox import running_firefox

ENTER, ARROW_DOWN = "\ue007", "\ue015"


def test_from_the_overview_into_a_fusion_and_back(tmp_path):
    file = tmp_path / "explorer.html"
    file.write_text(explorer(), encoding="utf-8")
    with running_firefox(find_browser("firefox", "firefox-esr"), tmp_path / "profile") as firefox:
        firefox.send("SetWindowRect", width=1400, height=900)
        firefox.send("Navigate", url=file.as_uri())
        assert firefox.text("#details h2") == "Live at the peak"
        firefox.click("#plot")
        assert "step=" in firefox.send("GetCurrentURL")
        firefox.click('.most-flops [data-link="#step/grown"]')
        assert firefox.text("#details .sharding .faint").startswith("dimension 0 in 2")

        firefox.type("#search", f"tanh(x){ENTER}")
        assert firefox.text("#details h2") == "bent"
        firefox.type("#details", f"{ARROW_DOWN}o")
        firefox.click('.box[data-link="#inner/difference"] .name')
        assert firefox.text("#details h2") == "difference"
        firefox.click("#back")
        firefox.find('.box.chosen[data-link="#step/fused"]')

        firefox.send("Navigate", url=f"{file.as_uri()}#%first")
        firefox.find('.box.chosen[data-link="#main/first"]')
