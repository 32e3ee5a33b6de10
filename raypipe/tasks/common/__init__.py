"""The base classes and helpers that several built-in tasks share. Read `token_task.py` first.

HubTask                             image_classification
  TokenTask                         question_answering, token_classification
    SequenceHeadTask                reward
      SequenceTask                  classification, multi_label, regression
    LanguageModelTask               causal_lm, masked_lm
      PolicyTask (in preference/)   dpo, orpo, kto
      EncoderDecoderTask            seq2seq
        CorruptionTask              span_corruption, denoising
"""
