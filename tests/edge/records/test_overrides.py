"""Authorization to loosen thresholds, and overrides across bundle changes."""

import sys
import time

import pytest
from msgspec.structs import replace

from edge import Inspector
from edge.bundle.directory import Bundle, write_bundle
from edge.bundle.store import BundleStore
from edge.core.class_rule import ClassRule
from edge.heads import YoloHead
from edge.quality.image_quality import ImageQualityLimits
from edge.records.storage import model_configurations
from edge.records.storage.database import open_database
from edge.station.camera_pipeline import identify_model
from tests.edge.records.harness import GOOD, NEARLY
from tests.support.commands import run_command, run_flawgate_edge
from tests.support.line import wait_until
from tests.support.tiny_bundle import write_tiny_bundle

PASSWORD = "correct horse"
AUTHOR = ("--user", "ann", "--why", "a test")
LIGHT, DARK = ClassRule("light", "good"), ClassRule("dark")


def create_bundle(records_harness, name, **manifest_changes):
    """Return a bundle with the tiny network, but a different SHA-256."""
    bundle = Bundle.open(write_tiny_bundle(records_harness.directory / name))
    files = {path: bundle.read(path) for path in bundle.manifest.sha256}
    manifest = replace(bundle.manifest, provenance={"model": name}, **manifest_changes)
    write_bundle(bundle.directory, manifest, files)
    return bundle.directory


def get_dark_thresholds(rules):
    return rules[1].review_from, rules[1].reject_from


def read_active_thresholds(records_harness):
    with open_database(records_harness.records) as db:
        return get_dark_thresholds(
            model_configurations.get_active_configurations(db)["top"].classes
        )


def run_station(records_harness):
    """Return the thresholds of the first part, which the review UI must show too."""
    with records_harness.recording():
        thresholds = get_dark_thresholds(records_harness.view(GOOD).result.classes)
    assert read_active_thresholds(records_harness) == thresholds
    return thresholds


def set_thresholds(records_harness, *thresholds):
    client = records_harness.create_client()
    client.sign_in("qa", PASSWORD)
    assert client.change_thresholds(*thresholds).status_code == 303


def update_bundle(records_harness, bundle, *options, **expected):
    return records_harness.command("update", bundle, *AUTHOR, *options, **expected)


@pytest.fixture
def store(records_harness, add_user, monkeypatch):
    monkeypatch.setattr("edge.review.passwords._METHOD", "scrypt:1024:8:1")
    records_harness.bundle = records_harness.directory / "store"
    records_harness.configure()
    update_bundle(records_harness, create_bundle(records_harness, "first"))
    add_user("qa", PASSWORD)
    records_harness.run(NEARLY)
    return BundleStore(records_harness.bundle)


@pytest.mark.parametrize("had_user", [False, True])
def test_loosening_without_password_is_refused(records_harness, add_user, had_user):
    records_harness.run(GOOD)
    client = records_harness.create_client()
    if had_user:
        add_user("qa", PASSWORD)
        client.sign_in("qa", PASSWORD)
        records_harness.command("users remove", "qa")
        assert client.change_thresholds(1, 1).status_code == 401
    client.sign_in("qa")
    assert client.change_thresholds(0.3, 0.7).status_code == 303
    # Both raised, either one raised, one raised and one lowered, and the bundle's defaults.
    for thresholds in ((1, 1), (0.31, 0.7), (0.3, 0.71), (0.1, 0.9), (0.5, 0.8)):
        reply = client.change_thresholds(*thresholds)
        assert reply.status_code == 403 and "users add" in reply.text
    assert read_active_thresholds(records_harness) == (0.3, 0.7)
    add_user("qa", PASSWORD)
    assert client.change_thresholds(1, 1).status_code == 401  # the name-only session has ended
    set_thresholds(records_harness, 1, 1)
    assert read_active_thresholds(records_harness) == (1, 1)


def test_preview_stays_valid_when_csrf_token_is_signed_again(records_harness):
    records_harness.run(GOOD)
    client, path = (
        records_harness.create_client(),
        "/thresholds/preview?station=top&review-1=0.3&reject-1=0.8",
    )
    client.sign_in()
    form = {name: client.get_form_value(path, name) for name in ("previewed", "token")}
    time.sleep(1.1)  # a token holds a timestamp in seconds
    assert client.flask_client.post(path, data=form | {"why": "a test"}).status_code == 303


@pytest.mark.parametrize("route", ["update", "rollback", "fallback", "plain bundle"])
def test_bundle_change_keeps_tightened_and_drops_loosened_thresholds(records_harness, store, route):
    if route in ("rollback", "fallback"):
        update_bundle(records_harness, create_bundle(records_harness, "second"))
        run_station(records_harness)
    set_thresholds(records_harness, 0.1, 0.9)
    state = store.get_state()
    if route == "update":
        update_bundle(records_harness, create_bundle(records_harness, "second"))
    elif route == "rollback":
        records_harness.command("rollback", *AUTHOR)
    elif route == "fallback":
        store.roll_back_failed_bundle(state.current, state.previous[-1], "a test")
    else:
        records_harness.bundle = create_bundle(records_harness, "plain")
    assert run_station(records_harness) == run_station(records_harness) == (0.1, 0.8)
    assert records_harness.inspector.bundle.sha256 != state.current
    entries = [
        entry for entry in records_harness.export_csv("trail.csv") if entry["kind"] == "thresholds"
    ]
    assert len(entries) == 2 and state.current[:12] in entries[1]["why"]
    records_harness.command("records verify")


def test_update_logs_each_override_and_replay_predicts_it(records_harness, store):
    set_thresholds(records_harness, 0.1, 0.9)
    second = create_bundle(records_harness, "second")
    assert [change["new"] for change in records_harness.json("replay", second)["changes"]] == [
        "review"
    ]
    messages = run_flawgate_edge("update", records_harness.line, second, *AUTHOR).stderr
    assert "dark review_from 0.1 (the bundle has 0.5)" in messages
    assert "dark reject_from 0.9 -> 0.8" in messages


def test_ceiling_outlasts_stricter_bundle_until_user_loosens_it(records_harness, store):
    set_thresholds(records_harness, 0.3, 0.4)
    strict_rules = [LIGHT, replace(DARK, review_from=0.1, reject_from=0.2)]
    update_bundle(records_harness, create_bundle(records_harness, "strict", classes=strict_rules))
    assert run_station(records_harness) == (0.1, 0.2)
    update_bundle(records_harness, create_bundle(records_harness, "third"))
    assert run_station(records_harness) == (0.3, 0.4)
    set_thresholds(records_harness, 0.35, 0.8)
    loose_rules = [LIGHT, replace(DARK, review_from=0.6, reject_from=0.9)]
    update_bundle(records_harness, create_bundle(records_harness, "loose", classes=loose_rules))
    assert run_station(records_harness) == (0.35, 0.9)


def test_live_bundle_changes_carry_thresholds_within_each_recipe(records_harness, store):
    set_thresholds(records_harness, 0.1, 0.8)
    steps = [("other", 2, 0.5), ("second", 1, 0.1), ("third", 1, 0.1), ("other 2", 2, 0.5)]
    models = []
    for name, _, _ in steps:
        with Inspector(create_bundle(records_harness, name), "onnxruntime") as inspector:
            models.append(identify_model(inspector))

    def get_review_threshold(model):
        return (recorder.get_thresholds(model.bundle) or model.classes)[1].review_from

    with records_harness.recording() as recorder:
        for model, (_, recipe, expected) in zip(models, steps, strict=True):
            recorder.attach("top", model, recipe)
            assert get_review_threshold(model) == expected
        wait_until(
            lambda: (
                records_harness.query_column("SELECT count(*) FROM trail WHERE kind = 'model'")
                == [5]
            )
        )
    assert list(map(get_review_threshold, models)) == [step[2] for step in steps]
    # The restart uses recipe 1, although recipe 2 ran last.
    records_harness.bundle = create_bundle(records_harness, "after a restart")
    assert run_station(records_harness) == (0.1, 0.8)


@pytest.mark.parametrize(
    ("manifest_changes", "expected"),
    [
        ({"classes": [LIGHT, ClassRule("crack")]}, "'crack' (defect)"),
        ({"classes": [LIGHT, ClassRule("dark", "ignore")]}, "'dark' (ignore)"),
        ({"head": YoloHead()}, "task classifier -> detector"),
        (
            {"image_quality_limits": ImageQualityLimits({"brightness": (251, 255)})},
            "brightness 10 to 250 -> 251",
        ),
    ],
)
@pytest.mark.parametrize("damaged_file", [None, "store.json", "bundles/*/220.png"])
def test_update_for_another_product_is_refused(
    records_harness, manifest_changes, expected, damaged_file
):
    records_harness.bundle = records_harness.directory / "store"
    records_harness.configure()
    appearance = ImageQualityLimits({"brightness": (10, 250)})
    update_bundle(
        records_harness, create_bundle(records_harness, "first", image_quality_limits=appearance)
    )
    if damaged_file:
        next(records_harness.bundle.glob(damaged_file)).write_text("")
    before = (
        sorted(records_harness.bundle.rglob("*")),
        (records_harness.bundle / "store.json").read_text(),
    )
    message = update_bundle(
        records_harness, create_bundle(records_harness, "other", **manifest_changes), status=2
    )
    assert expected in message and "--allow-product-change" in message
    assert (
        sorted(records_harness.bundle.rglob("*")),
        (records_harness.bundle / "store.json").read_text(),
    ) == before


def test_allowed_product_change_has_no_fallback_and_guards_rollback(records_harness, store):
    set_thresholds(records_harness, 0.1, 0.8)
    other = create_bundle(records_harness, "other", classes=[LIGHT, ClassRule("crack")])
    done = run_flawgate_edge(
        "update", records_harness.line, other, *AUTHOR, "--allow-product-change"
    )
    assert "no defect class 'dark'" in done.stderr
    assert run_station(records_harness) == (0.5, 0.8) and not store.get_state().on_probation
    assert "another product" in records_harness.command("rollback", *AUTHOR, status=2)
    records_harness.command("rollback", *AUTHOR, "--allow-product-change")
    assert run_station(records_harness) == (0.1, 0.8)


def test_commands_without_review_extra_work_except_users_add(records_harness, store):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['flask', 'flask_wtf', 'werkzeug'])); "
        "from edge.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    base_install = (sys.executable, "-c", script)
    run_command(
        *base_install,
        "update",
        records_harness.line,
        create_bundle(records_harness, "second"),
        *AUTHOR,
    )
    refused = run_command(
        *base_install, "users", "add", records_harness.line, "bo", *AUTHOR, status=2
    )
    assert "[review] extra" in refused.stderr
