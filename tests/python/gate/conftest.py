from experts.conftest import one_thread  # noqa: F401
