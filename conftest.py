def pytest_addoption(parser):
    where = 'such as "cuda", or "standin" for the tests\' own. Benchmarks take a GPU by default'
    parser.addoption("--device", help=f"where to run the library's calls, {where}")
    parser.addoption("--share", type=int, default=1, help="run a fixed 1/N of the tests")
