from contextvars import ContextVar

from nbtrace.ir.scopes import setting


def test_a_block_that_is_closed_late_does_not_bring_an_ended_one_back():
    variable = ContextVar("variable", default="none")

    def stranded():
        with setting(variable, "inner"):
            yield variable.get()

    with setting(variable, "outer"):
        generator = stranded()
        assert next(generator) == "inner"
    generator.close()
    assert variable.get() == "none"
