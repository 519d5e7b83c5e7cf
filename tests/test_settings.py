import pytest

from sglang_wavefill.errors import BadInput
from sglang_wavefill.planner.overrides import Overrides
from sglang_wavefill.settings import PREFIX, Settings, load_settings, settings_in
from tests.helpers import ROOT


@pytest.fixture
def load(monkeypatch):
    def with_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name if "SGLANG" in name.upper() else PREFIX + name, value)
        return load_settings()

    return with_variables


def test_defaults(load):
    settings = load()
    assert settings.overrides == Overrides() and settings.sm_count is None and not settings.strict


def test_every_setting(load, tmp_path):
    settings = load(
        TARGET_CTAS="512", NSPLIT="3", BLOCK_H="32", ROUTE="ours", SM_COUNT="94", STRICT="1",
        TUNED_DIR=str(tmp_path), INDEXER_BLOCK="128", INDEXER_WARPS="8",
    )  # fmt: skip
    assert settings.overrides == Overrides(
        nsplit=3, target_ctas=512, block_h=32, force_ours=True, key_block=128, indexer_warps=8
    )
    assert (settings.sm_count, settings.tuned_dir, settings.strict) == (94, tmp_path, True)


@pytest.mark.parametrize("form", ["{}", " {} ", '"{}"', "'{}'", "{}\r", '"{}"\r'])
@pytest.mark.parametrize("case", [str.lower, str.upper, str.title])
def test_values_as_people_type_them(load, form, case):
    values = {
        "TARGET_CTAS": "256",
        "NSPLIT": "auto",
        "BLOCK_H": "16",
        "INDEXER_BLOCK": "64",
        "INDEXER_WARPS": "auto",
        "ROUTE": "ours",
        "STRICT": "true",
        "FUSED_BLOCK": "off",
    }
    settings = load(**{name: form.format(case(value)) for name, value in values.items()})
    assert settings.overrides == Overrides(
        target_ctas=256, block_h=16, force_ours=True, key_block=64
    )
    assert settings.strict and settings.fused_block is False


def test_an_empty_value_is_the_default(load):
    assert (
        load(**{name.upper(): "" for name in Settings.model_fields}) == Settings.model_construct()
    )


def test_a_name_in_lower_case_counts(load):
    assert load(sglang_wavefill_nsplit="4").nsplit == 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TARGET_CTAS", "0"),
        ("TARGET_CTAS", "256 # fastest"),
        ("TARGET_CTAS", "9" * 5000),
        ("NSPLIT", "-2"),
        ("NSPLIT", "2.5"),
        ("NSPLIT", "257"),
        ("BLOCK_H", "24"),
        ("INDEXER_BLOCK", "32"),
        ("INDEXER_WARPS", "6"),
        ("ROUTE", "stock"),
        ("SM_COUNT", "0"),
        ("TUNED_DIR", "/no/such/folder"),
        ("STRICT", "2"),
        ("FUSED_BLOCK", "ours"),
    ],
)
def test_a_bad_value_is_named(load, name, value):
    with pytest.raises(BadInput, match=f"{name}='") as error:
        load(**{name: value})
    assert value[:20] in str(error.value)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("SGLANG_WAVEFILL_TARGET_CTA", "did you mean SGLANG_WAVEFILL_TARGET_CTAS"),
        ("SGLANG_WAVEFIL_STRICT", "did you mean SGLANG_WAVEFILL_STRICT"),
        ("SGLANG_WAVEFILL_TURBO_MODE", "the settings are"),
    ],
)
def test_a_misspelt_name_is_named(load, name, advice):
    with pytest.raises(BadInput, match=f"{name} is not a setting; {advice}"):
        load(**{name: "1"})


@pytest.mark.parametrize(("block", "warps"), [("64", "8"), ("64", "16"), ("128", "16")])
def test_more_warps_than_a_key_block_can_feed_are_named(load, block, warps):
    assert load(INDEXER_WARPS=warps).overrides == Overrides(indexer_warps=int(warps))
    with pytest.raises(
        BadInput, match=f"WARPS={warps} cannot go with {PREFIX}INDEXER_BLOCK={block}"
    ):
        load(INDEXER_BLOCK=block)


def test_other_programs_variables_are_left_alone(load, monkeypatch, caplog):
    monkeypatch.setenv("NSPLIT", "5")
    settings = load(
        SGLANG_SM120_MMA_TARGET_CTAS="512", SGLANG_SM120_MMA_BLOCK_H="many",
        SGLANG_SM120_MMA_NSPLIT="4", SGLANG_PLUGINS="wavefill",
    )  # fmt: skip
    assert settings.overrides == Overrides() and not caplog.messages


def test_the_example_file_names_every_setting_and_loads(load):
    text = (ROOT / "configs/wavefill.env").read_text()
    assert all(PREFIX + name.upper() in text for name in Settings.model_fields)
    lines = [line.split("=") for line in text.splitlines() if line.startswith(PREFIX)]
    assert load(**dict(lines)).strict


@pytest.mark.parametrize("name", ["WAVEFILL_STRICT", "VLLM_WAVEFILL_STRICT", "wavefill_strict"])
def test_a_near_miss_is_named_unless_it_feeds_the_real_setting(name):
    with pytest.raises(BadInput, match=f"did you mean {PREFIX}STRICT"):
        settings_in({name: "1"})
    assert settings_in({name: "1", f"{PREFIX}STRICT": "1"}).strict


@pytest.mark.parametrize("service", [PREFIX, f"{PREFIX}DECODE_", "WAVEFILL_"])
def test_kubernetes_service_links_and_our_other_variables_are_left_alone(service):
    links = "PORT", "SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_30000_TCP"
    names = [service + link for link in (*links, "PORT_30000_TCP_ADDR")]
    variables = dict.fromkeys([*names, "WAVEFILL_FLAGS", "WAVEFILL_API_KEY"], "x")
    variables["HOST_WAVEFILL_CACHE_DIR"] = "x"
    assert settings_in(variables) == Settings.model_construct()


def test_another_servers_settings_owe_nothing_to_ours(monkeypatch):
    monkeypatch.setenv(f"{PREFIX}STRICT", "1")
    assert not settings_in({}).strict
