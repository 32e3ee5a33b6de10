"""The base classes and helpers that several built-in tasks share. Read `token_task.py` first.

HubTask                             image_classification
  TokenTask                         question_answering
    SequenceTask                    classification, regression
    LanguageModelTask               causal_lm, masked_lm
      EncoderDecoderTask            seq2seq
        CorruptionTask              span_corruption, denoising
"""
