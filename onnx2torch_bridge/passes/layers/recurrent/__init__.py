"""RNN, GRU and LSTM nodes, with what exporters write around them, as torch.nn's layers."""
