import pytest

from build_tools.support import manifest
from build_tools.support.cache import Cache


@pytest.fixture(autouse=True, scope="session")
def _compilers_are_hashed_once():
    """Hashing them is most of a tiny build. A cache of a test's own, and a verb in another process, still do it all."""
    tools, hashed, is_intact = Cache.from_environment().folder("tools"), set(), manifest.is_intact

    def remembering(folder, *, trust_dates):
        intact = is_intact(folder, trust_dates=trust_dates or folder in hashed)
        if intact and not trust_dates and folder.parent == tools:
            hashed.add(folder)
        return intact

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "is_intact", remembering)
        yield
