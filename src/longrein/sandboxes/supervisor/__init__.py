"""The supervisor: a small process for each sandbox, which starts it, acts in it, enforces its limits and ends it.

bubblewrap cannot start a second program in a running sandbox, and an image need hold nothing of ours. So the supervisor
joins the sandbox's namespaces, as `nsenter` does. It sees the sandbox's files and network and has only its
capabilities, but stays in our PID namespace, where nothing inside can see or signal it. Its children start inside.
A second supervisor joins the sandbox to run a task's tests apart from what the agent has left.

Supervisors are forked from a server that imports only the standard library: forking the trainer would cost more than
the sandbox, and a process with threads cannot join a user namespace. A supervisor ends its sandbox when its socket
closes, which the kernel guarantees however the trainer ends.
"""
