"""Run the tests marked `on_ranks` in a multi-process launch instead of in the pytest process."""

import pytest

from tests.support.launching import LaunchCache


@pytest.fixture(scope="session", autouse=True)
def launches(request, tmp_path_factory):
    launches = LaunchCache(lambda: tmp_path_factory.mktemp("launch"))
    selected = [item for item in request.session.items if item.get_closest_marker("on_ranks")]
    for item in sorted(selected, key=lambda item: get_marker_options(item)["last"]):
        launches.schedule_test(item.function, item.callspec.params["world_size"], get_marker_options(item)["launcher"])
    return launches


def get_marker_options(item):
    return item.get_closest_marker("on_ranks").kwargs


def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("on_ranks"):
        return None
    test, fixtures = pyfuncitem.function, pyfuncitem.funcargs
    launch = fixtures["launches"].get_launch(test, fixtures["world_size"], get_marker_options(pyfuncitem)["launcher"])
    launch.assert_passed(test)
    return True
