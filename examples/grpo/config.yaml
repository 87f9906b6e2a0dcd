model: distilbert/distilgpt2
reward_model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
reward_url: http://${service:reward}/score
steps: 30
lr: 0.001

hydra:
  job_logging:
    root:
      level: WARNING # Otherwise each request to the model hub is logged.
  launcher:
    services:
      reward:
        command: python examples/grpo/reward_server.py --model ${reward_model} --host $HOST --port $PORT
        ready: http:/health
