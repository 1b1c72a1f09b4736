import pytest

from build_tools.automation.dist_tests.models import Model, chosen_models, listed_models
from build_tools.support.errors import UsageError

ENTRY = '["org/new-1.5b"]\nsize = "large"\nstand_in.model_type = "llama"\n'


def chosen(selection):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_DIST_MODEL", selection)
        return chosen_models()


def ids(selection):
    return [model.id for model in chosen(selection)]


@pytest.mark.parametrize("selection", ["", "  "])
def test_the_default_is_the_small_models(selection):
    listed = listed_models()
    assert ids(selection) == [model.id for model in listed if not model.large]
    assert "facebook/opt-125m" in ids(selection)
    assert "meta-llama/Llama-2-7b-hf" in {model.id for model in listed} - set(ids(selection))


def test_a_list_keeps_its_order_and_drops_repeats():
    assert ids(" meta-llama/llama-2-7b-hf , org/other,,org/other,") == ["meta-llama/Llama-2-7b-hf", "org/other"]


def test_only_listed_models_have_a_stand_in():
    listed, unlisted = chosen("facebook/opt-125m,org/other")
    assert listed.stand_in["model_type"] == "opt"
    assert unlisted.stand_in is None


def test_a_variant_is_a_model_of_its_own():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert {name, f"{name}+lora", f"{name}+w4a16"} <= set(ids(""))
    (model,) = chosen(f"{name}+lora".lower())
    assert (model.source, model.variant, model.stand_in["model_type"]) == (name, "lora", "llama")


def test_a_folder_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model").mkdir()
    with pytest.raises(UsageError, match=r"no config\.json"):
        ids("my model")
    (tmp_path / "my model" / "config.json").touch()
    assert ids("my model") == [str(tmp_path / "my model")]


@pytest.mark.parametrize("selection", [",", "./missing", "a/b/c", "--help", "a b", "$(id)", "~nobody-x/m", "x" * 9999])
def test_a_senseless_selection_is_refused(selection):
    with pytest.raises(UsageError, match="TEST_DIST_MODEL"):
        ids(selection)


@pytest.mark.parametrize("text", [ENTRY, "\ufeff" + ENTRY, ENTRY.replace("\n", "\r\n"), ENTRY.rstrip()])
def test_one_table_adds_a_model(tmp_path, text):
    (tmp_path / "models.toml").write_bytes(text.encode())
    assert listed_models(tmp_path / "models.toml") == [Model("org/new-1.5b", True, {"model_type": "llama"})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY.replace('"org/new-1.5b"', "org/new"), "line 1"),
        (ENTRY.replace('"org/new-1.5b"', "new-1.5b"), "in quotes"),
        (ENTRY.replace("org/new", "org/$(new)"), "must be a hub id"),
        (ENTRY.replace("large", "huge"), "size cannot be 'huge'. Choose from: small, large"),
        (ENTRY.replace("model_type", "type"), "model_type"),
        (ENTRY.replace("size", "sise"), "Did you mean 'size'"),
        (ENTRY + "timeout = 1\n", "unknown key 'timeout'"),
        (ENTRY + 'variants = ["dora"]\n', r"org/new-1.5b.variants\[0\] cannot be 'dora'"),
        (ENTRY + 'stand_in_only = "no"\n', "must be true or false"),
        (ENTRY + ENTRY, "twice"),
        ("", "lists no model"),
    ],
)
def test_a_mistake_in_the_list_is_named(tmp_path, text, message):
    (tmp_path / "models.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        listed_models(tmp_path / "models.toml")
