# Any torch.nn.Module: model=custom model._target_=my.Net +model.width=64
_target_: ???
