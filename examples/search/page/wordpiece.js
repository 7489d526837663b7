// The tokenizer of an uncased BERT.

const LONGEST_WORD = 100;
const ALONE = /[\p{P}!-/:-@[-`{-~\p{Unified_Ideograph}]/gu; // Each of these is a word.

export function tokenizer(vocabulary, mostTokens) {
  const ids = new Map(vocabulary.split(/\r?\n/).map((piece, id) => [piece, id]));

  // The longest known piece first.
  function pieces(word) {
    if (word.length > LONGEST_WORD) return ['[UNK]'];
    const found = [];
    for (let start = 0, end; start < word.length; start = end) {
      const piece = () => (start ? '##' : '') + word.slice(start, end);
      for (end = word.length; !ids.has(piece()); ) if (--end === start) return ['[UNK]'];
      found.push(piece());
    }
    return found;
  }

  return (text) => {
    const plain = text.toLowerCase().normalize('NFD').replace(/[\t\n\r]/g, ' ').replace(/[\p{Mn}\p{C}\uFFFD]/gu, '');
    const words = plain.replace(ALONE, ' $& ').split(/\s+/);
    return ['[CLS]', ...words.flatMap(pieces).slice(0, mostTokens - 2), '[SEP]'].map((piece) => ids.get(piece));
  };
}
