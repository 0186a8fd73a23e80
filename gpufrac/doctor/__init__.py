"""`gpufrac doctor`: whether a cluster or a machine is set up well. `*_facts` look, `*_checks` decide."""
