from wheelmill._base.calls import Reporter
from wheelmill._build.engines import cibw


def test_only_the_choice_of_image_and_program_reaches_cibuildwheel(monkeypatch):
    monkeypatch.setenv("CIBW_MANYLINUX_X86_64_IMAGE", "mine")
    monkeypatch.setenv("CIBW_ENVIRONMENT", "CUDAARCHS=75")
    notes, reporter = [], Reporter()
    reporter.note = notes.append
    cibw.note_ignored_variables(reporter)

    assert cibw.cibw_env("PATH")["CIBW_MANYLINUX_X86_64_IMAGE"] == "mine"
    assert "CIBW_ENVIRONMENT" not in cibw.cibw_env("PATH")
    assert notes == ["Ignoring CIBW_ENVIRONMENT: the matrix and the package decide that."]


def test_another_image_does_not_reuse_compiled_wheels(monkeypatch):
    before = cibw.engine_name()
    monkeypatch.setenv("CIBW_MANYLINUX_X86_64_IMAGE", "mine")
    assert cibw.engine_name() != before
