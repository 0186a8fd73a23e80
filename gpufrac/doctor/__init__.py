"""`gpufrac doctor`: whether a cluster or a machine is set up well.

`*_facts` look and `*_checks` decide. A topic with a module of its own, such as `quotas`, has both there.
"""
