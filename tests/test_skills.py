import json

import pytest
from teaching import PROBLEMS, figure, questions, teach

from metacog_nbs import MetacogError, load_problems
from metacog_nbs.data.catalogue import locate
from metacog_nbs.models.scripted import ScriptedModel
from metacog_nbs.skills import clustering, inference, labelling
from metacog_nbs.skills.parts.grouping import group_by_model
from metacog_nbs.skills.parts.repository import Repository, import_labels


@pytest.mark.slow
def test_skill_beats_random_and_a_rerun_is_free(run_skills):
    report, model = run_skills()
    assert figure(report, "skill", "accuracy").value == 100 and figure(report, "random", "accuracy").value < 10
    assert figure(report, "skill-random", "accuracy_gain").low > 50
    assert figure(report, "skill", "accuracy:money").n == 4
    table = (report.out / "results.csv").read_bytes()
    again, model = run_skills(lambda text, seed: pytest.fail("the model was called"))
    assert model.usage["new"] == 0 and (again.out / "results.csv").read_bytes() == table


def test_cot_and_random_cause_no_labelling_and_do_not_depend_on_skill(run_skills):
    alone, model = run_skills(methods="cot,random")
    assert model.usage["new"] == 80 and not (alone.out / "repository.json").exists()
    assert len({tuple(item["exemplars"]) for item in alone.items if item["method"] == "cot"}) == 1
    assert [item["exemplars"] for item in run_skills()[0].items[:80]] == [item["exemplars"] for item in alone.items]


def test_a_test_question_is_never_its_own_exemplar(run_skills):
    report, _ = run_skills(dataset=locate("bundled", "test")[0], shots=4)
    assert all(item["id"] not in item["exemplars"] and len(set(item["exemplars"])) == 4 for item in report.items)
    assert figure(report, "cot", "self_excluded").value == 40
    assert figure(report, "skill", "topped_up").value == 40  # each skill has three other questions


@pytest.mark.slow
def test_bad_replies_are_counted_and_stay_in_the_denominator(run_skills):
    def moody(text, seed):
        if "Merge them" not in text and questions(text)[-1].topic == "money":
            return "Hmm"
        return teach(text, seed)

    report, _ = run_skills(moody)
    assert figure(report, "skill", "no_skill").value == figure(report, "skill", "unparsed").value == 4
    assert figure(report, "skill", "accuracy")[["value", "n"]].tolist() == [90, 40]
    assert figure(run_skills(moody, labelling)[0], "labelling", "unlabelled").value == 11
    built, _ = run_skills(moody, clustering)
    assert len(built.items) == 110 and figure(built, "other", "questions").value == 11


def test_a_collapse_is_detected(run_skills):
    def lumper(text, seed):
        return json.dumps({"maths": text.rpartition("\n\n")[2].split()}) if "Merge them" in text else teach(text, seed)

    with pytest.raises(MetacogError, match="collapsed: one group holds 30 of 30"):
        run_skills(lumper, clustering, grouping="model")


@pytest.mark.parametrize("reply", ["", "no", '{"a": ', '{"all": [1, null, ["x"]]}', "[" * 5000])
def test_no_name_is_lost_to_a_bad_grouping(reply):
    names = [f"skill_{i}" for i in range(400)]
    grouping = group_by_model(ScriptedModel(lambda text, seed: reply), names)
    assert grouping.skill_of == {name: name for name in names} and "400 of 400" in grouping.fault


@pytest.mark.slow
def test_an_edited_repository_is_used_and_never_overwritten(run_skills, tmp_path):
    file = run_skills(stage=clustering)[0].out / "repository.json"
    content = json.loads(file.read_text())
    content["skills"]["money"] = content["skills"]["money"][:1]
    file.write_text(edited := json.dumps(content), encoding="utf-16")
    report, model = run_skills(name="fresh", repository=file, methods="skill")
    assert figure(report, "skill", "topped_up").value == 4 and model.usage["new"] == 120
    run_skills(stage=clustering)
    assert [path.read_text("utf-16") for path in file.parent.glob("repository.earlier-*")] == [edited]


@pytest.mark.parametrize(
    "content, cause",
    [
        ({"format": 2, "skills": {}}, "format 2"),
        ([], "not a skill repository"),
        ({"format": 1, "skills": {"a": [{"question": "q"}]}}, "exemplar 1 of 'a' has no answer"),
        ({"format": 1, "skills": {"a": [{"questoin": "q"}]}}, "Did you mean 'question'"),
    ],
)
def test_a_broken_repository_names_its_fault(tmp_path, content, cause):
    (tmp_path / "r.json").write_text(json.dumps(content))
    with pytest.raises(MetacogError, match=cause):
        Repository.load(tmp_path / "r.json")


def test_format_1_opens_and_answers_stay_text(tmp_path):
    (tmp_path / "r.json").write_text('{"format": 1, "skills": {"a": [{"question": "q", "answer": 1.50}]}}')
    assert Repository.load(tmp_path / "r.json").skills["a"][0].answer == "1.50"


def test_prompts_can_be_overridden(run_skills, tmp_path):
    (tmp_path / "p.toml").write_text("[bundled]\nsolve = '''{exemplars} BITTE {question}'''")
    report, _ = run_skills(
        lambda text, seed: "yes" if "BITTE" in text else "no", methods="cot", prompts=tmp_path / "p.toml"
    )
    assert {item["text"]["reply"] for item in report.items} == {"yes"}
    (tmp_path / "p.toml").write_text('solve = "{exemplars} \\boxed{} {question}"')
    with pytest.raises(MetacogError, match="backslash"):
        run_skills(methods="cot", prompts=tmp_path / "p.toml")


def test_text_stays_text_and_can_be_left_out(run_skills, tmp_path):
    name = "=1+1 <script>$\\bad{$"
    exemplars = [{"question": f"q{i}", "answer": "1"} for i in range(3)]
    (tmp_path / "r.json").write_text(json.dumps({"format": 1, "skills": {name: exemplars, "b": []}}))
    for stage in (clustering, inference):
        report, _ = run_skills(lambda text, seed: name, stage, repository=tmp_path / "r.json", keep_text=False)
        page = (report.out / "report.html").read_text()
        assert "<script>" not in page and "&lt;script&gt;" in page
        assert "\\bad{" not in (report.out / "tables.tex").read_text()
        assert not any(question in (report.out / "items.jsonl").read_text() for question in PROBLEMS)


def test_published_labels_import(public_data):
    repository = import_labels(locate("gsm8k_skills", "train"), load_problems("gsm8k", "train"))
    assert (len(repository.skills), len(repository.exemplars)) == (14, 7473)
    source = import_labels(locate("math_skills", "train"), load_problems("math", "train")).source
    assert source["unused_labels"] == 1  # one key of the algebra file is a stray fragment of text


@pytest.mark.parametrize(
    "reply",
    [
        '```json\n{"sums": ["adding",], "geometry_skills": ["area"]}\n```',
        '{"sums": {"skills": ["adding"]}, "geometry_skills": {"why": "so", "members": ["area"]}}',
        '{"groups": [{"name": "sums", "skills": ["adding"]}, {"name": "geometry_skills", "skills": ["area"]}]}',
        '[{"broader_skill": "sums", "covers": ["adding"]}, {"name": "geometry_skills", "skills": ["area"]}, {"na',
        '{"skills": {"sums": ["adding"], "geometry_skills": ["area"]}}',
    ],
)
def test_groups_in_any_nesting(reply):
    grouping = group_by_model(ScriptedModel(lambda text, seed: reply), ["adding", "area"])
    assert grouping.skill_of == {"adding": "sums", "area": "geometry_skills"}


@pytest.mark.parametrize(
    "reply, skill",
    [
        ("{'skill': 'unit_rate', 'reason': 'x'}", "unit_rate"),
        ("ratios\nReason: x", "ratios"),
        ("Skill: जोड़ना", "जोड़ना"),
    ],
)
def test_labels_as_models_write_them(reply, skill):
    assert labelling.label_questions(ScriptedModel(lambda text, seed: reply), ["q"]) == [
        (skill, "x" * ("x" in reply), 1)
    ]


def test_one_file_is_split_into_training_and_test_questions(run_skills):
    report, _ = run_skills(dataset=locate("bundled", "test")[0], limit=20, train_limit=20, methods="cot")
    assert figure(report, "cot", "self_excluded").value == 0
    assert len({tuple(item["exemplars"]) for item in report.items}) == 1


@pytest.mark.slow
def test_one_skill_for_every_test_question_is_reported(run_skills):
    repository = run_skills(stage=clustering)[0].out / "repository.json"
    report, _ = run_skills(lambda text, seed: "money", name="stubborn", repository=repository, methods="skill")
    assert any("40 of 40 test questions got the skill money" in note for note in report.record["deviations"])
