from dkm.algorithms.stopping import Limits

REFINING = Limits(100, 1e-5)


def refining_shares(request):
    return []
from dkm.seeding.forgy import forgy
search = forgy
