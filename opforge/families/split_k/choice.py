from opforge.generator import Choice
def choose(configurations, problem, target):
    return Choice(configurations[0 if configurations[0].vector <= problem.widest_load else 1], "")
