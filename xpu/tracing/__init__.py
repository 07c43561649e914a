"""From a Python call to a running program. A lone op and a jitted function go the same way.

keys.py describes the arguments, and call.py looks that up. Only if it is new does trace.py run the
function on stand-ins and record its ops, and plan.py lower those to a program, in
which fusion.py has joined some of them.
"""
