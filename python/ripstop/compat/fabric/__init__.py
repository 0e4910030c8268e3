"""The interface of IBM's Elastic Distributed Training, translated onto `ripstop.Trainer`."""
