redis: ${service:redis}
actors: 2
updates: 60
episodes: 8 # for each rank and update
lr: 0.01

hydra:
  launcher:
    services:
      redis:
        # The password comes through a pipe, so that `ps` does not show it.
        command: >-
          echo "requirepass $ORCHESTRATE_SECRET" |
          redis-server - --bind $HOST --port $PORT --dir ${job_dir} --save ''
      actors:
        command: python examples/actors/actor.py --redis ${service:redis} --count ${actors}
        ready: log:actors are connected
