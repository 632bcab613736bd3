"""The engine. To follow a request, read engine.py, scheduler.py, request.py and then forward/passes.py."""
