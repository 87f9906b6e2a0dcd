from forked_ranks import ask, job

__all__ = ["ask", "job"]
